"""The code that runs inside a training process. No other package imports torch, apart from the demo."""
