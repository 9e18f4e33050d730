# Two nodes of 8 GPUs as a plain indexed Job. Set the image, which needs torch, train-exporter and your train.py.
apiVersion: v1
kind: Service
metadata:
  name: llama-ft # gives the pods the names by which they find each other
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: llama-ft
---
apiVersion: batch/v1
kind: Job
metadata:
  name: llama-ft
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        train-exporter/scrape: "true"
    spec:
      subdomain: llama-ft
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
            - --master-addr=llama-ft-0.llama-ft
            - --master-port=29500
            - train.py
          env:
            - name: TRAIN_EXPORTER_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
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
