"""What a model is: its config, its checkpoint's headers, and the role of each tensor."""
