"""The interactive explorer, on stock ipywidgets."""
