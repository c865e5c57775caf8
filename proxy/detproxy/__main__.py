from detproxy.cli.main import main

main(prog_name="detproxy")
