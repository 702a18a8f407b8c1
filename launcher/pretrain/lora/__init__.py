"""LoRA: small matrices that are trained beside a model's frozen linear layers. peft supplies the layer."""
