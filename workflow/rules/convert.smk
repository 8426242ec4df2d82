rule convert:
    """Convert the model to mcore and prove it, as a CPU job."""
    input:
        ancient(controller.after("fetch")),
    output:
        controller.marker("convert"),
    log:
        controller.log("convert"),
    conda:
        "../../envs/environment.yaml"
    resources:
        **controller.resources("convert"),
    params:
        command=controller.command("convert"),
    shell:
        "{params.command} >{log:q} 2>&1"
