# Any timm model, by name. Needs the `models` extra
_target_: timm.create_model
model_name: resnet10t  # one of timm.list_models()
pretrained: false  # start from the hub's weights
in_chans: null  # null takes it from the stream
num_classes: null  # null takes it from the stream and the task
