rule sweep:
    """Run an Optuna study, in one allocation."""
    input:
        ancient(controller.after("preprocess", "convert")),
    output:
        controller.marker("sweep"),
    log:
        controller.log("sweep"),
    conda:
        "../../envs/environment.yaml"
    resources:
        **controller.resources("sweep"),
    params:
        command=controller.command("sweep"),
    shell:
        "{params.command} >{log:q} 2>&1"
