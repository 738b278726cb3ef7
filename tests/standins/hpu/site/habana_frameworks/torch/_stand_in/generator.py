"""Random streams. The default one is a CPU-type generator, apart from torch's own."""

import torch

from . import card

HostGenerator = torch.Generator
default = HostGenerator()


def for_one_op(generator):
    """An op draws one 32-bit seed and gives it to a device kernel, so its values never equal the CPU's."""
    seed = torch.randint(2**32, (), generator=generator or default)
    return HostGenerator().manual_seed(int(seed))


class DeviceGenerator(HostGenerator):
    device = torch.device("hpu", 0)


class Constructor(type):
    """Takes the place of torch.Generator, whose constructor cannot be extended from Python."""

    def __call__(cls, device="cpu"):
        if torch.device(device).type != "hpu":
            return HostGenerator(device)
        if card.SERVER.generator_refused:
            raise RuntimeError("Device type HPU is not supported for torch.Generator() api.")
        return DeviceGenerator()

    def __instancecheck__(cls, instance):
        return isinstance(instance, HostGenerator)


def patch_torch():
    seed_torch = torch.manual_seed

    def manual_seed(seed):
        default.manual_seed(int(seed))
        return seed_torch(seed)

    torch.manual_seed = manual_seed
    torch.Generator = Constructor("Generator", (), {})
