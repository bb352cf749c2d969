"""Pipeline parallelism: a model's stages on sub-meshes, kept busy by micro-batches."""
