# python -m gensocket.train: train a model on a stream. -m runs a sweep side by side.
defaults:
  - producer: null  # Start this producer, rather than attach to a running stream.
  - model: cnn
  - optimizer: adamw
  - schedule: null  # Of the learning rate. null keeps it constant.
  - _self_
  - producer@validation: null  # Score on this producer, such as real data.
  - task: auto  # classify, rotation, distill or sae. The last two bring a model of their own.
  - override hydra/launcher: joblib

name: default  # The running stream to attach to, if no producer is given.
layer: null  # The field that task=sae learns. null: the stream's only one of floats.
kl: forward  # task=distill's divergence from the teacher: forward or reverse.
max_steps: null  # Stop after this many steps...
epochs: null  # ...or this many passes, whichever comes first. With neither: 200 steps.
batch_size: null  # Samples in a step. null takes the producer's batches.
drop_last: false  # Leave out an epoch's last batch if it is short.
publish_every: null  # Steps between sending the weights to the producer, as its learner.
checkpoint_every: null  # Steps between checkpoints. null saves only at the end, and on Ctrl-C.
resume: null  # Go on with the job, or with -m and its arguments the sweep, in this folder.
seed: 0  # Fixes what the model draws from torch, NumPy and Python, such as its first weights.
data_seed: null  # Fixes the data. null: 0, or the running stream's own seed.
late_join: true  # As for python -m gensocket, for a producer that this command starts.
device: auto  # cpu, cuda:1, or auto, which deals a sweep's jobs out over the GPUs.
data_device: null  # Where a producer that this command starts runs. null: a GPU if there is one.
held_out: {}  # The producer's keys that differ for held-out data. With no other path or split: split=test.
validation: null  # In place of held_out, a producer of its own: producer@validation=NAME.
eval_every: null  # Steps between evaluations. null evaluates only at the end.
eval_steps: 8  # The most held-out batches to evaluate on. They are kept in memory. 0: none.
metric: loss  # What a job returns to Hydra's sweeper: loss, accuracy, text_loss or explained.
min_consumers: null  # Start together with this many trainers. null: the jobs that run side by side.
start_timeout: 60  # Seconds to wait for them.
connect_timeout: 60  # Seconds to wait for the stream to appear.

hydra:
  # With microseconds, so that commands that start together get a folder each.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  job:
    name: train
  callbacks:
    sweep:
      _target_: gensocket._train.sweep.Sweep
  job_logging:
    formatters:
      simple:
        format: "%(asctime)s %(message)s"
        datefmt: "%H:%M:%S"
  help:
    app_name: gensocket.train
    template: |
      Train a model on a stream, or a sweep of them side by side on the same batches.

        python -m gensocket.train -m producer=dataset optimizer.lr=1e-2,1e-3 model=cnn,mlp
        python -m gensocket.train name=cifar max_steps=500 checkpoint_every=100
        python -m gensocket.train producer=select producer.keep=0.25 publish_every=1
        python -m gensocket.train -m task=distill producer=teacher producer.source.path=train.txt \
            +held_out.path=val.txt model.width=128,256

      Up to 8 jobs run at once; hydra.launcher.n_jobs changes that.

      Groups:
      $APP_CONFIG_GROUPS
      Keys:
      $CONFIG
