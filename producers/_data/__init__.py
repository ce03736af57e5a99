"""What the dataset, folder and text producers are made of."""
