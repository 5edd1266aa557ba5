"""SimCLR's views for a whole batch at once, on the model's device, each with its own parameters.

The distributions are those of Lightly's `SimCLRTransform`, but colour is jittered in a fixed order.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

_CROP_TRIES = 10
DRAWS = 2 * _CROP_TRIES + 11  # uniform random numbers that decide one view


@dataclass(frozen=True)
class Views:
    size: int
    min_scale: float
    color_strength: float
    gray_prob: float
    blur_prob: float

    def __call__(self, squares: Tensor, aspects: Tensor, draws: Tensor) -> Tensor:
        """squares [B, 3, S, S] from 0 to 255, squeezed from photos of width / height `aspects` [B],
        and draws [B, DRAWS] -> views [B, 3, size, size] from 0 to 255."""
        jitter, (gray, blur, sigma) = draws[:, -8:-3], draws[:, -3:].T
        views = self._jitter(self._cut(squares, self.crops(aspects, draws)), jitter)
        views = torch.where(_column(gray < self.gray_prob), rgb_to_grayscale(views), views)
        return _blur(views, torch.where(blur < self.blur_prob, 0.1 + 1.9 * sigma, 0.01))

    def crops(self, aspects: Tensor, draws: Tensor) -> Tensor:
        """What each view shows: normalized (cx, cy, w, h) [B, 4], with w negative if mirrored."""
        draws = draws[:, :-8]
        areas = self.min_scale + (1 - self.min_scale) * draws[:, :_CROP_TRIES]
        ratios = (4 / 3) ** (2 * draws[:, _CROP_TRIES:-3] - 1)
        # If no try fits, the last resort is the largest crop of an allowed shape.
        nearest = aspects.clamp(3 / 4, 4 / 3)[:, None] / aspects[:, None]
        ratios = torch.cat([ratios / aspects[:, None], nearest], dim=1)
        areas = torch.cat([areas, torch.minimum(nearest, 1 / nearest)], dim=1)
        widths, heights = (areas * ratios).sqrt(), (areas / ratios).sqrt()  # shares of the photo
        first = (torch.maximum(widths, heights) <= 1 + 1e-5).byte().argmax(1, keepdim=True)
        width, height = widths.gather(1, first), heights.gather(1, first)

        across, down, mirror = draws[:, -3:, None].unbind(1)
        centres = [0.5 + (across - 0.5) * (1 - width), 0.5 + (down - 0.5) * (1 - height)]
        return torch.cat([*centres, torch.where(mirror < 0.5, -width, width), height], dim=1)

    def _cut(self, squares: Tensor, crops: Tensor) -> Tensor:
        centre_x, centre_y, width, height = crops[:, :, None].unbind(1)
        steps = (2 * torch.arange(self.size, device=squares.device) + 1) / self.size - 1
        xs, ys = 2 * centre_x - 1 + width * steps, 2 * centre_y - 1 + height * steps
        grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), dim=3)
        return F.grid_sample(squares, grid, padding_mode="border", align_corners=False)

    def _jitter(self, views: Tensor, draws: Tensor) -> Tensor:
        amounts = (2 * draws[:, 1:] - 1) * self.color_strength * (draws[:, :1] < 0.8)
        brightness, contrast, saturation = map(_column, (1 + 0.8 * amounts[:, :3].T).clamp(min=0))
        views = (views * brightness).clamp_(max=255)
        mean = rgb_to_grayscale(views).mean((2, 3), keepdim=True)
        views = torch.lerp(mean, views, contrast).clamp_(0, 255)
        views = torch.lerp(rgb_to_grayscale(views), views, saturation).clamp_(0, 255)
        return _turn_hue(views, _column(0.2 * amounts[:, 3]))


def _column(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _turn_hue(views: Tensor, turns: Tensor) -> Tensor:
    """Hue moves round the colour hexagon; each pixel keeps its largest and smallest channel."""
    red, green, blue = views.split(1, dim=1)
    top = views.amax(1, keepdim=True)
    chroma = top - views.amin(1, keepdim=True)
    other = torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(top == red, green - blue, other) / chroma.clamp(min=1e-6) + 6 * turns
    places = sixths + torch.arange(5, 0, -2, device=views.device)[:, None, None]
    places = places - 6 * (places / 6).floor()
    return top - chroma * torch.minimum(places, 4 - places).clamp_(0, 1)


def _blur(views: Tensor, sigmas: Tensor) -> Tensor:
    """A separable Gaussian is a matrix on each side of the image."""
    pixels = torch.arange(views.shape[-1], device=views.device)
    kernels = (-(((pixels[:, None] - pixels) / _column(sigmas)) ** 2) / 2).softmax(-1)
    kernels = F.threshold(kernels, 1e-6, 0.0)  # denormal numbers are slow on a CPU
    return kernels @ views @ kernels.transpose(2, 3)
