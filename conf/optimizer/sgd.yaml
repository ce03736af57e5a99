# Stochastic gradient descent with momentum
_target_: torch.optim.SGD
lr: 0.05  # learning rate
momentum: 0.9  # the share of the last update that is kept
weight_decay: 0.0  # L2 penalty
