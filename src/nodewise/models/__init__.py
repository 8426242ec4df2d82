"""One description of a model and one of a layout, shared by validation and training."""
