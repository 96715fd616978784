"""A master and two workers on loopback, started from pip's PySpark."""

import contextlib
import os
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pyspark

ROOT, HOME = Path(__file__).parents[2], Path(pyspark.__file__).parent


class Cluster:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = str(free.getsockname()[1])
        self.folder, self.url = folder, f"spark://127.0.0.1:{self._port}"
        self._env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._env |= {
            "SPARK_HOME": str(HOME),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_DAEMON_MEMORY": "512m",
        }

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as stack:
            self._start(stack, "master", "master.Master", "--port", self._port)
            self._await("master", "New state: ALIVE")
            for name in ("first", "second"):
                sizes = ("--cores", "1", "--memory", "2g", "--work-dir", self.folder / name)
                self._start(stack, name, "worker.Worker", *sizes, self.url)
            for name in ("first", "second"):
                self._await(name, "Successfully registered")
            yield self

    def _start(self, stack, name, kind, *options):
        command = [HOME / "bin" / "spark-class", f"org.apache.spark.deploy.{kind}"]
        command += ["--host", "127.0.0.1", "--webui-port", "0", *options]
        env = self._env | {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
        log = stack.enter_context((self.folder / f"{name}.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        stack.callback(process.terminate)

    def _await(self, name, words):
        log, deadline = self.folder / f"{name}.log", time.monotonic() + 120
        while words not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    def python_without_the_package(self):
        """It sees this Python's libraries, but not the link to the editable install."""
        folder = self.folder / "bare"
        if not folder.exists():
            venv.create(folder, symlinks=True)
            (site,) = folder.glob("lib/python*/site-packages")
            (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        return folder / "bin" / "python"

    def submit(self, *arguments, cwd, conf=None, check=True):
        command = [HOME / "bin" / "spark-submit", "--master", self.url]
        command += ["--properties-file", ROOT / "conf" / "standalone.conf"]
        pythons = dict.fromkeys(
            ("spark.pyspark.python", "spark.pyspark.driver.python"), sys.executable
        )
        for name, value in (pythons | (conf or {})).items():
            command += ["--conf", f"{name}={value}"]
        options = {"cwd": cwd, "env": self._env, "capture_output": True, "text": True}
        done = subprocess.run([*command, *arguments], timeout=1200, **options)
        assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout
