"""The HTTP endpoint: its routes, who may see what, and the server behind them."""
