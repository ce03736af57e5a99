# python -m gensocket.tune: fit a few-step solver to a diffusion model.
defaults:
  - producer: diffusion  # diffusion or class_diffusion, with the keys that you will serve it with.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

out: solver.json  # The file to write. Serve with producer.scheduler set to it.
overwrite: false  # Replace that file if it exists.
tables: [5, 6, 7, 8, 10]  # Fit a table for each of these numbers of steps, and for producer.steps.
samples: null  # How many trajectories to fit. null: four batches, and at least 32.
rounds: 100  # Steps of gradient descent for producer.steps, or else for each table until one is as exact as DDIM.
test_samples: 32  # How many others to measure the error on.
fine_steps: 40  # Steps of the solution that the tables are fitted to and measured against.
seed: 0  # Fixes the noise.
device: null  # cpu, cuda, cuda:1. null: a GPU if there is one.

hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
  help:
    app_name: gensocket.tune
    template: |
      Fit a solver to a diffusion model, so that a few steps do the work of many.

        python -m gensocket.tune producer=diffusion producer.model=my_model out=solver.json
        python -m gensocket producer=diffusion producer.model=my_model producer.scheduler=solver.json

      Keys:
      $CONFIG
