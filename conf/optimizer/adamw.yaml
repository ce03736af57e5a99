# Adam with decoupled weight decay
_target_: torch.optim.AdamW
lr: 0.003  # learning rate
weight_decay: 0.01  # shrinks each weight by lr times this in a step
