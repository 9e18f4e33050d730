# Two nodes of 8 GPUs as a Kubeflow PyTorchJob. Set the image, which needs torch, train-exporter and your train.py.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: llama-ft
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        metadata:
          labels:
            train-exporter/scrape: "true"
        spec:
          terminationGracePeriodSeconds: 60 # time for a last scrape, without which a cancelled job looks down
          containers:
            - name: pytorch # the operator requires this name
              image: your-training-image
              command: [train-exporter, run, --, torchrun] # which reads the operator's PET_* variables
              args: [train.py]
              env:
                - name: TRAIN_EXPORTER_JOB
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['training.kubeflow.org/job-name']
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm # loader workers need more than a container's 64 MB
              emptyDir: {medium: Memory}
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
