# The learning rate falls to 0 along half a cosine. Any torch scheduler can be a _target_
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${max_steps}  # steps until it reaches eta_min
eta_min: 0.0  # the last learning rate
