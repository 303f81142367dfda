"""An open model: its memory plan, the path that it takes, and the tokens that it holds."""
