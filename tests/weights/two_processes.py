"""One of two processes that share a mesh over loopback. Arguments: a port, 0 or 1, and a folder."""

import sys
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
import safetensors.numpy
from jax.sharding import AxisType, NamedSharding

import jreshape as jrs

if __name__ == "__main__":
    address, rank, folder = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2]), Path(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, initialization_timeout=120
    )
    weights = jrs.WeightMap([("{name}.{n}", "{name}", "out in -> n in out")])
    host = np.arange(2 * 256 * 256, dtype="float32").reshape(2, 256, 256)
    tensors = {f"{name}.{n}": host[n] + i for i, name in enumerate("abc") for n in range(2)}
    specs = {"a": jax.P(None, "x"), "b": jax.P(None, None, "x"), "c": jax.P()}
    with patch.object(safetensors.numpy, "save_file", wraps=safetensors.numpy.save_file) as save:
        for kind in (AxisType.Auto, AxisType.Explicit):
            with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), (kind,))):
                like = {
                    name: jax.ShapeDtypeStruct(host.shape, "f4", sharding=NamedSharding(mesh, spec))
                    for name, spec in specs.items()
                }
                everywhere = NamedSharding(mesh, jax.P())
                like["key"] = jax.ShapeDtypeStruct((), jax.random.key(0).dtype, sharding=everywhere)
                model = weights.load(tensors, like)
                assert model["key"].sharding == everywhere
                assert not model["a"].is_fully_addressable
                for shard in model["a"].addressable_shards:
                    np.testing.assert_array_equal(shard.data, host.mT[shard.index])
                weights.save(model, path := folder / f"{kind.name}.safetensors")
                np.testing.assert_equal(safetensors.numpy.load_file(path), tensors)
    try:
        weights.save(model, folder / "no folder" / "model.safetensors")
    except OSError:  # in both, so that neither waits for ever
        print(f"wrote {save.call_count} files")
