"""What the diffusion producers share."""
