# Writes a TrainJob for Kubeflow Trainer v2. Its settings stand under `kubeflow.`.
_target_: ddp_lab.launch.launchers.kubeflow.Kubeflow
