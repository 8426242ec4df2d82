rule tasks:
    """Run lm-evaluation-harness's tasks on the base model and the export."""
    input:
        ancient(controller.after("fetch", "convert", "train")),
    output:
        controller.marker("tasks"),
    log:
        controller.log("tasks"),
    conda:
        "../../envs/environment.yaml"
    resources:
        **controller.resources("tasks"),
    params:
        command=controller.command("tasks"),
    shell:
        "{params.command} >{log:q} 2>&1"
