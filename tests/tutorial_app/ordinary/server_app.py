import json
from pathlib import Path

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedtail.flower import TailStrategy
from ordinary.task import Net

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = TailStrategy(FedAvg(), "crepa+ci", tail=[2])
    result = strategy.start(grid, ArrayRecord(Net().state_dict()), context.run_config["rounds"])
    losses = [own["eval_loss"] for own in result.evaluate_metrics_clientapp.values()]
    Path(context.run_config["out"]).write_text(json.dumps([losses, strategy.records]))
