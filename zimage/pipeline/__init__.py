"""`ZImagePipeline`: the engine under the names that diffusers uses."""
