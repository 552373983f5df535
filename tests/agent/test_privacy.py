import contextlib
import http.client
import stat

from tests.support.files import write_files


def test_a_home_that_everyone_could_read_is_closed(start_agent, tmp_path):
    home = write_files(tmp_path / "home", {"id": "old\n", "compile-cache/entry": ""})
    home.chmod(0o755)
    assert start_agent(keep_spare=False).summary["id"] == "old"
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


def test_a_web_site_that_points_its_name_at_loopback_reads_no_metrics(start_agent):
    address = start_agent(http="127.0.0.1:0", keep_spare=False).summary["http"]

    def status(host):
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", "/metrics", headers={"Host": host})
            return connection.getresponse().status

    assert (status(address), status("localhost"), status("site.example:80")) == (200, 200, 403)
