# Two nodes of 8 GPUs as a JobSet. Set the image, which needs torch, train-exporter and your train.py.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llama-ft
spec:
  failurePolicy:
    maxRestarts: 3
  replicatedJobs:
    - name: node
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0 # a failed pod restarts the whole set
          template:
            metadata:
              labels:
                train-exporter/scrape: "true"
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 60 # time for a last scrape, without which a cancelled job looks down
              containers:
                - name: trainer
                  image: your-training-image
                  command: [train-exporter, run, --, torchrun]
                  args:
                    - --nnodes=2
                    - --nproc-per-node=8
                    - --node-rank=$(NODE_RANK)
                    - --master-addr=$(TRAIN_EXPORTER_JOB)-node-0-0.$(TRAIN_EXPORTER_JOB)
                    - --master-port=29500
                    - train.py
                  env:
                    - name: TRAIN_EXPORTER_JOB
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
                    - name: NODE_RANK
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - name: shm # loader workers need more than a container's 64 MB
                  emptyDir: {medium: Memory}
