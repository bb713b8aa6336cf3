"""SageMaker: its limits (`endpoint`), and inference hooks for people's own scripts (`hooks`)."""
