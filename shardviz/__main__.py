from shardviz._api.cli import main

raise SystemExit(main())
