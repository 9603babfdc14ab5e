"""Adapts a small U-Net from one domain to another, and prints its mean IoU on the target.

    python docs/examples/segmentation.py rapid_stain.npz standard_stain.npz --method=scda

Each file holds `images`, uint8 `[N, height, width, channels]`, and `masks`, integers `[N, height, width]`, in which
255 marks a pixel to ignore. Height and width are multiples of 4. The target's masks are used only for the final score.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from uda_jax import losses

WIDTH, BATCH_SIZE, STEPS, IGNORED = 8, 4, 1000, 255
PRETRAINING, ROUNDS = 0.15, 20  # PFAN's defaults.


def block(inputs: int, outputs: int, rngs: nnx.Rngs, stride: int = 1) -> nnx.Sequential:
    convolution = nnx.Conv(inputs, outputs, (3, 3), stride, use_bias=False, rngs=rngs)
    return nnx.Sequential(convolution, nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs), nnx.relu)


class UNet(nnx.Module):
    def __init__(self, channels: int, num_classes: int, rngs: nnx.Rngs) -> None:
        self.first = block(channels, WIDTH, rngs)
        self.down = nnx.List(
            nnx.Sequential(block(n, 2 * n, rngs, stride=2), block(2 * n, 2 * n, rngs)) for n in (WIDTH, 2 * WIDTH)
        )
        self.up = nnx.List(block(3 * n, n, rngs) for n in (2 * WIDTH, WIDTH))
        self.head = nnx.Linear(WIDTH, num_classes, rngs=rngs)
        # Only PFAN uses these two.
        self.discriminator = nnx.Sequential(nnx.Linear(WIDTH, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 1, rngs=rngs))
        self.pfan = nnx.Variable(losses.pfan_state(num_classes, WIDTH))

    def __call__(self, images: jax.Array) -> jax.Array:
        """Returns the features of every pixel, `[images, height, width, WIDTH]`."""
        maps, skipped = self.first(images / 127.5 - 1), []
        for layer in self.down:
            skipped.append(maps)
            maps = layer(maps)
        for layer in self.up:
            maps = layer(jnp.concatenate([maps.repeat(2, axis=1).repeat(2, axis=2), skipped.pop()], axis=-1))
        return maps


def loss_fn(model: UNet, method: str, batch: tuple, progress: float, key: jax.Array) -> jax.Array:
    source, masks, target = batch
    if method == "source_only":
        labels = jax.nn.one_hot(masks, model.head.out_features)  # An ignored pixel gets no class.
        return optax.softmax_cross_entropy(model.head(model(source)), labels).sum() / labels.sum().clip(min=1)
    source, target = jnp.split(model(jnp.concatenate([source, target])), 2)  # Batch norm sees both domains.
    if method == "scda":
        return losses.scda_loss(model.head, source, masks, target, progress, key=key)[0]
    state, logits = model.pfan.get_value(), model.head(source)
    loss, (state, _) = losses.pfan_loss(state, model.discriminator, logits, source, masks, target, progress)
    model.pfan.set_value(state)
    return loss


@functools.partial(nnx.jit, static_argnums=2)
def train_step(
    model: UNet, optimizer: nnx.Optimizer, method: str, batch: tuple, progress: float, key: jax.Array
) -> None:
    optimizer.update(model, nnx.grad(lambda model: loss_fn(model, method, batch, progress, key))(model))


@nnx.jit
def begin_round(model: UNet, batch: tuple) -> None:
    source, masks, target = batch
    source, target = jnp.split(model(jnp.concatenate([source, target])), 2)
    model.pfan.set_value(losses.pfan_round(model.pfan.get_value(), source, masks, target)[0])


def train(source: np.ndarray, masks: np.ndarray, target: np.ndarray, method: str, steps: int, seed: int) -> UNet:
    model = UNet(source.shape[-1], int(masks[masks != IGNORED].max()) + 1, nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(0.01, steps)), wrt=nnx.Param)
    random = np.random.default_rng(seed)

    def draw(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        index = random.integers(len(source), size=count)
        return source[index], masks[index], target[random.integers(len(target), size=count)]

    round_starts = np.linspace(PRETRAINING * steps, steps, ROUNDS, endpoint=False).astype(int)
    for step in range(steps):
        if method == "pfan" and step in round_starts:
            begin_round(model, draw(4 * BATCH_SIZE))  # A few images have enough pixels for the prototypes.
        train_step(model, optimizer, method, draw(BATCH_SIZE), step / steps, jax.random.key(random.integers(2**31)))
    model.eval()
    return model


def mean_iou(model: UNet, images: np.ndarray, masks: np.ndarray) -> float:
    """The intersection over union of all pixels, in percent, averaged over the classes that `masks` has."""
    predict = nnx.jit(lambda model, image: model.head(model(image[None]))[0].argmax(axis=-1))
    found, true = np.stack([predict(model, image) for image in images])[masks != IGNORED], masks[masks != IGNORED]
    return 100 * np.mean([np.sum((found == k) & (true == k)) / np.sum((found == k) | (true == k)) for k in set(true)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=np.load)
    parser.add_argument("target", type=np.load)
    parser.add_argument("--method", choices=["source_only", "scda", "pfan"], default="scda")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    source, target = flags.source, flags.target
    shapes = source["images"].shape[1:], target["images"].shape[1:]
    if shapes[0] != shapes[1] or len(shapes[0]) != 3 or shapes[0][0] % 4 or shapes[0][1] % 4:
        parser.error(f"Resize the images to one [height, width, channels], with sides that 4 divides, not {shapes}.")
    trained = train(source["images"], source["masks"], target["images"], flags.method, flags.steps, flags.seed)
    print(f"Mean IoU on the source: {mean_iou(trained, source['images'], source['masks']):.1f}")
    if "masks" in target:
        print(f"Mean IoU on the target: {mean_iou(trained, target['images'], target['masks']):.1f}")
