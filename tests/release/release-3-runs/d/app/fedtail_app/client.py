from fedtail.flower import client_app

app = client_app()
