# Torchvision's ResNet-18; for another, set model._target_. Needs the `models` extra
_target_: torchvision.models.resnet18
num_classes: null  # null takes it from the stream and the task
