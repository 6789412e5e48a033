# An ordinary Job. `podguard k8s examples/job.yaml` adds the gate and a node affinity to it.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: pytorch/pytorch:2.4.1-cuda12.4-cudnn9-runtime
          command: [python, -c, "import torch; print(torch.ones(1, device='cuda') + 1)"]
          resources:
            limits:
              nvidia.com/gpu: 1
