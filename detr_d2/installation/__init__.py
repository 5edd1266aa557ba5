"""Install Detectron2 without a compiler. Nothing here imports it."""
