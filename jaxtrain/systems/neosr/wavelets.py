"""The bands that a discriminator sees under wavelet guidance: Korkmaz et al., arXiv:2402.19215."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrain.systems.neosr.losses.colour import BT601_LUMA, as_rgb, mix
from jaxtrain.systems.neosr.losses.criteria import Images
from jaxtrain.systems.neosr.losses.filtering import filter_along

# The low-pass decomposition filter of Daubechies' least asymmetric wavelet of order 19.
_SYM19 = np.array([
    5.4877327682158e-07, -6.4636513033460e-07, -1.1880518269824e-05, 8.8733121737293e-06,
    1.1553923333579e-04, -4.6120396002106e-05, -6.3576451500433e-04, 1.5915804768085e-04,
    2.1214250281823e-03, -1.1607032572062e-03, -5.1222050025830e-03, 7.9684383206133e-03,
    1.5797439295675e-02, -2.2651993378246e-02, -4.6635983534939e-02, 7.0155738571742e-03,
    8.9545911730436e-03, -6.7525058040294e-02, 1.0902582508128e-01, 5.7814494533861e-01,
    7.1955552571639e-01, 2.5826616923728e-01, -1.7659686625203e-01, -1.1624173010740e-01,
    9.3630843415897e-02, 8.4072676279245e-02, -1.6908234861345e-02, -2.7709896931311e-02,
    4.3193518748950e-03, 8.2622369555283e-03, -6.1792232779831e-04, -1.7049602611650e-03,
    1.2930767650701e-04, 2.7621877685734e-04, -1.6821387029374e-05, -2.8151138661550e-05,
    2.0623170632396e-06, 1.7509367995349e-06,
])  # fmt: skip

# Reversed, so that a correlation with them is the convolution with the wavelet's filters.
_LOW = _SYM19[::-1] / _SYM19.sum()
_HIGH = _SYM19 * (-1) ** np.arange(len(_SYM19))


def wavelet_bands(images: Images) -> Float[Array, "batch height width 3"]:
    """The three weighted detail bands of the luma, from one undecimated, circular level."""
    images = as_rgb(images).astype(jnp.promote_types(images.dtype, jnp.float32))
    luma = 16 + mix(images, BT601_LUMA[None])
    low, high = (filter_along(luma, taps, 2, "wrap") for taps in (_LOW, _HIGH))
    bands = [(0.035, low, _HIGH), (0.025, high, _LOW), (0.02, high, _HIGH)]
    return jnp.concatenate([w * filter_along(x, taps, 1, "wrap") for w, x, taps in bands], axis=-1)
