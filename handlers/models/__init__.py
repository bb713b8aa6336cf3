"""The kinds of model. Each implements `core.model.Model`, and `opening` picks the right one."""
