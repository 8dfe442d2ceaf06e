"""Collects matplotlib figures. With no display, matplotlib selects the Agg backend."""

import binascii
import io
import sys
import warnings


def suppress_show_warning():
    """With Agg, show() warns that figures cannot be shown. The guest returns them as images instead."""
    warnings.filterwarnings("ignore", r".*(non-GUI backend|non-interactive, and thus cannot be shown)", UserWarning)


def collect_figures():
    """Closes the open figures, and returns them as PNG images."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return []
    images = []
    try:
        for figure_number in pyplot.get_fignums():
            png_buffer = io.BytesIO()
            pyplot.figure(figure_number).savefig(png_buffer, format="png")
            data = binascii.b2a_base64(png_buffer.getvalue(), newline=False).decode()
            images.append({"mimeType": "image/png", "data": data})
    finally:
        pyplot.close("all")
    return images
