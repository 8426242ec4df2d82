rule fetch:
    """Download hub files and task data on the submitting host, which is the one with a network."""
    output:
        controller.marker("fetch"),
    log:
        controller.log("fetch"),
    localrule: True
    conda:
        "../../envs/environment.yaml"
    resources:
        mem_mb=2048,
    params:
        command=controller.command("fetch"),
    shell:
        "{params.command} >{log:q} 2>&1"
