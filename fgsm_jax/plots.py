"""A Matplotlib figure that needs no pyplot, and so no display or global state."""

import base64
import io

import matplotlib
from etils import epath
from matplotlib.figure import Figure

from fgsm_jax import files


class Plot(Figure):
    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), layout="constrained")

    def write(self, path: epath.Path) -> None:
        files.write(path, self._encoded(path.suffix[1:]))

    def as_html(self) -> str:
        return f'<img src="data:image/png;base64,{base64.b64encode(self._repr_png_()).decode()}">'

    def _repr_png_(self) -> bytes:
        return self._encoded("png")

    def _encoded(self, kind: str) -> bytes:
        buffer = io.BytesIO()
        # Without a date, the same figure gives the same file.
        metadata = {"CreationDate": None} if kind == "pdf" else None
        # Conferences refuse the Type 3 fonts that Matplotlib embeds by default.
        with matplotlib.rc_context({"pdf.fonttype": 42}):
            self.savefig(buffer, format=kind, dpi=130, metadata=metadata)
        return buffer.getvalue()
