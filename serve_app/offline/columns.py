"""Which keys a data file may have. A table's columns are matched to them in any letter case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from serve_app.errors import SettingsError, did_you_mean

NOTES = frozenset(
    "id idx index uuid source split category topic language lang metadata note notes".split()
)
"""What datasets say about a row, and no trainer puts into its prompt."""
AUDIO_KEYS = ("audio", "file_name", "audio_filepath")
TRANSCRIPT_KEYS = ("text", "sentence", "transcription", "transcript")
"""What datasets of speech call a recording's path, and its words."""


@dataclass(frozen=True, kw_only=True)
class Columns:
    prompts: Collection[str]
    """A header has at least one of these."""
    others: Collection[str]
    """The rest of those that are applied. One that ends in a dot stands for all that begin so."""
    harmless: Collection[str] = NOTES
    advice: str = ""

    def is_header(self, cells: Sequence[str]) -> bool:
        return any(_plain(cell) in self.prompts for cell in cells)

    def keys_of(self, header: Sequence[str], ignores_unknown: bool) -> dict[str, str]:
        """For each column that is applied, its key. An unknown column is refused."""
        keys: dict[str, str] = {}
        for name in map(str.strip, header):
            key = _plain(name)
            if key in keys.values():
                raise SettingsError(f"header: two columns are named {key!r}. Remove or rename one.")
            if self._is_applied(key):
                keys[name] = key
            elif not (ignores_unknown or self._is_harmless(key)):
                known = [*self.prompts, *self.others]
                raise SettingsError(
                    f"header: the column {name[:80]!r} would not be used."
                    f"{did_you_mean(key, known)} Remove it, "
                    f"or add `--set unknown_keys=ignore`.{self.advice}"
                )
        return keys

    def no_header(self, first_line: str) -> SettingsError:
        return SettingsError(
            f"header: no line near the top names a column {', '.join(self.prompts)}. "
            f"The first one is {first_line.strip()[:80]!r}."
        )

    def _is_applied(self, key: str) -> bool:
        group, dot, _ = key.partition(".")
        return key in self.prompts or group + dot in self.others

    def _is_harmless(self, key: str) -> bool:
        is_row_number = not key or key.startswith("unnamed:")  # as pandas writes its index
        return is_row_number or key in self.harmless


def _plain(name: str) -> str:
    return name.strip().lower()
