"""Runs `nodewise doctor --layouts`."""

import subprocess
import sys


def doctor_of_layouts(folder, *options):
    arguments = [sys.executable, "-m", "nodewise", "doctor", "--layouts", *options]
    done = subprocess.run(
        arguments, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    print(done.stdout)
    return done
