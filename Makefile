
# Its older MuJoCo owns the same files as the newest, so it gets a folder of its own.
.venv/robotics: .venv/installed-dev
	rm -rf $@ $@.partial
	$(BIN)/pip install --target $@.partial gymnasium-robotics "mujoco<3.12"
	mv $@.partial $@
