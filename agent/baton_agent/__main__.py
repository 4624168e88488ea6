from baton_agent.cli.main import main

main()
