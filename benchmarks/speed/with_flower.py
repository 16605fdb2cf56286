"""FedAvg in Flower's simulation runtime, with one single-threaded Ray actor for each core."""

import flower_client
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from job import Job


def main() -> None:
    job, server = Job(), ServerApp()
    clients = len(job.shards)

    def mark(number: int, _: ArrayRecord) -> None:
        if number:
            job.mark()

    @server.main()
    def _(grid: Grid, context: Context) -> None:
        model = job.model(channels_last=True)
        strategy = FedAvg(
            fraction_evaluate=0.0, min_train_nodes=clients, min_available_nodes=clients
        )
        result = strategy.start(grid, ArrayRecord(model.state_dict()), job.rounds, evaluate_fn=mark)
        model.load_state_dict(result.arrays.to_torch_state_dict())
        job.finish(model)

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"include_dashboard": False, "log_to_driver": False},
    }
    run_simulation(server, flower_client.app, clients, backend_config=backend)


if __name__ == "__main__":
    main()
