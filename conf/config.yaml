# python -m gensocket: serve one stream.
defaults:
  - producer: diffusion  # What makes the batches. --help lists the choices.
  - cluster: null  # ray: spread the producer, and the stream, over a Ray cluster.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

name: default  # What trainers pass to Consumer.
seed: null  # With one, each trainer gets the same batches whoever else comes. null: the data of 0.
device: null  # Where batches are shared: cpu, cuda, cuda:1. null leaves them where they are made.
epochs: null  # Whole passes that each trainer gets before the server exits. null: for ever.
min_consumers: 1  # Hold the first batch until this many trainers have asked for it...
start_timeout: 60  # ...or until this many seconds after the first did.
slots: 8  # Batches kept for trainers in step: how far the fastest trainer can lead the slowest.
late_join: true  # Let trainers in any order join a shuffled source mid-epoch.
max_stall: null  # Drop a trainer that makes others wait this many seconds inside a pass.
rows_are_samples: null  # May batches be cut and joined? null: yes, unless a collate_fn makes them.

hydra:
  # A server writes no files of its own.
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
  help:
    app_name: gensocket
    template: |
      Make each batch once, and broadcast it to every trainer on this machine.

        python -m gensocket producer=diffusion name=cifar producer.batch_size=16
        python -m gensocket --config-dir my_conf producer=mine

      Producers (add --help after producer=<name> to see its keys):
      ${gensocket_producers:}

      Keys:
      $CONFIG
      Other commands: python -m gensocket.train, gensocket.tune, gensocket.status and gensocket.doctor.
