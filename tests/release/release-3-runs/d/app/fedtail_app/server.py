from pathlib import Path

from fedtail.flower import server_app

app = server_app(Path(__file__).with_name("config.toml"))
