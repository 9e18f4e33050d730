"""The manifests in examples/kubernetes/, and the pods that their controllers would make."""

from tests.support.kubernetes import ROOT, documents

FOLDER = ROOT / "examples/kubernetes"
NAMES = sorted(path.stem for path in FOLDER.glob("*.yaml"))


def pods(name):
    """For each pod: its template, the fields that its controller adds for the downward API, and the variables."""
    job = documents((FOLDER / f"{name}.yaml").read_text())[-1]
    spec, job_name = job["spec"], job["metadata"]["name"]
    if job["kind"] == "PyTorchJob":
        templates = [each["template"] for each in spec["pytorchReplicaSpecs"].values() for _ in range(each["replicas"])]
        fields = {"metadata.labels['training.kubeflow.org/job-name']": job_name}
        shared = {"PET_NNODES": str(len(templates)), "PET_NPROC_PER_NODE": spec["nprocPerNode"]}
        shared["WORLD_SIZE"] = str(len(templates) * int(spec["nprocPerNode"]))
        return [
            (each, fields, shared | dict.fromkeys(("PET_NODE_RANK", "RANK"), str(index)))
            for index, each in enumerate(templates)
        ]
    label = "batch.kubernetes.io/job-name"
    if job["kind"] == "JobSet":
        label, spec = "jobset.sigs.k8s.io/jobset-name", spec["replicatedJobs"][0]["template"]["spec"]
    index_field = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    return [
        (spec["template"], {f"metadata.labels['{label}']": job_name, index_field: str(index)}, {})
        for index in range(spec["completions"])
    ]
