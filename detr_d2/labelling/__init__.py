"""Labels for unlabeled images, from the model that is being trained."""
