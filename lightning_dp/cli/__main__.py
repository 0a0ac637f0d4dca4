from lightning_dp.cli import main

main()
