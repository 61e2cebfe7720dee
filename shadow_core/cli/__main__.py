from shadow_core.cli.main import main

main()
