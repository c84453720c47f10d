"""A store as Ollama lays it out."""

import hashlib
import json

LIBRARY = "manifests/registry.ollama.ai/library"


class Store:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True)

    def blob(self, content):
        digest = hashlib.sha256(content).hexdigest()
        (self.root / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    def manifest(self, **layers):
        listed = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **self.blob(content)}
            for kind, content in layers.items()
        ]
        return json.dumps({"schemaVersion": 2, "layers": listed or None})

    def write(self, place, text):
        (self.root / place).parent.mkdir(parents=True, exist_ok=True)
        (self.root / place).write_text(text)

    def add(self, place, **layers):
        self.write(place, self.manifest(**layers))
