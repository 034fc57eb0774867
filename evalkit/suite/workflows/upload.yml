      - name: Upload the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: evalkit-report
          path: ${{ runner.temp }}/evalkit
