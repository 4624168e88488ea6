"""Fine-tuning jobs. The coordinator keeps them and drives their steps, and any member takes orders for them."""
