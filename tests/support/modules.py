"""Small torch models with unusual weights. Importing this skips the test module where torch is absent."""

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
torch.set_num_threads(1)  # on a busy machine, torch's threads spend their time waiting for each other


def build_mlp(width=128, depth=8, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def get_model_bytes(*modules):
    storages = (tensor.untyped_storage() for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def run_forward(model, device, shape=(4, 128)):
    """Return the model's output for a fixed input."""
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return model(inputs.to(device)).cpu()


def has_equal_state(model, twin):
    state, twin_state = model.state_dict(), twin.state_dict()
    return state.keys() == twin_state.keys() and all(
        torch.equal(state[key].cpu(), twin_state[key].cpu()) for key in state
    )


class LoraLinear(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.full((4, base.in_features), 0.01, device=base.weight.device))
        self.up = nn.Parameter(torch.full((base.out_features, 4), 0.02, device=base.weight.device))

    def forward(self, inputs):
        return self.base(inputs) + inputs @ self.down.T @ self.up.T


class OpaqueTensor(torch.Tensor):
    """A quantized weight: a wrapper subclass that holds integers and scales."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, integers, scales):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scales.dtype, device=integers.device)

    def __init__(self, integers, scales):
        self.integers, self.scales = integers, scales

    @classmethod
    def from_weight(cls, weight):
        scales = weight.detach().abs().amax(1, keepdim=True) / 127
        return nn.Parameter(cls((weight.detach() / scales).round().to(torch.int8), scales), requires_grad=False)

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten.detach.default:
            return cls(arguments[0].integers, arguments[0].scales)
        plain = [value.integers * value.scales if isinstance(value, cls) else value for value in arguments]
        return operation(*plain, **keywords or {})


class QuantizedTensor(OpaqueTensor):
    """The same, with the flatten protocol that exposes its inner tensors."""

    def __tensor_flatten__(self):
        return ["integers", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return QuantizedTensor(**inner)


def build_diffusion_pipeline(**components):
    diffusers = pytest.importorskip("diffusers")
    if "unet" not in components:
        components["unet"] = diffusers.UNet2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            block_out_channels=(32, 32),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        ).eval()
    if "vqvae" not in components:
        components["vqvae"] = diffusers.VQModel(latent_channels=4, block_out_channels=(32,)).eval()
    pipeline = diffusers.LDMPipeline(scheduler=diffusers.DDIMScheduler(), **components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate_image(pipeline):
    images = pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images
    return torch.from_numpy(images)
